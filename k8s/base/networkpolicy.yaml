apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dovetail
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: dovetail
  policyTypes: [Ingress]
  ingress:
    # Ray's processes talk on ports that they choose at random.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: dovetail
    # The API, with /health and /metrics.
    - ports:
        - port: 8000
    # The operator deploys the application through Ray's dashboard.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
