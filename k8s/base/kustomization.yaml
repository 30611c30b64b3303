# Not deployable alone: an overlay adds the Serve config and the engine pods' resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cache.yaml
  - disruption-budget.yaml
  - networkpolicy.yaml
  - rayservice.yaml
