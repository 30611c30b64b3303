# The limits equal num_cpus and num_gpus, so a pod holds one engine.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
