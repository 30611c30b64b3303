# The limits are four times num_cpus and num_gpus, so a pod holds the four ranks of one engine.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
    limits: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
