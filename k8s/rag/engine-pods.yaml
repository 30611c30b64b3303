# A pod holds one chat engine, or an embedder and a reranker together.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 10Gi}
    limits: {cpu: "4", memory: 10Gi}
