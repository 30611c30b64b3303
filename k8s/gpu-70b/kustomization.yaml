apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dovetail
resources:
  - ../base
images:
  - name: dovetail
    newName: dovetail # The name that you pushed the image under.
    newTag: 0.2.0
patches:
  - path: engine-pods.yaml
    target:
      kind: RayService
  - patch: |-
      - {op: replace, path: /spec/resources/requests/storage, value: 200Gi} # The weights are 132 GiB.
    target:
      kind: PersistentVolumeClaim

# serve.yaml becomes the RayService's serveConfigV2. The ConfigMap only carries it there.
configMapGenerator:
  - name: serve
    files: [config=serve.yaml]
    options:
      annotations:
        config.kubernetes.io/local-config: "true"
replacements:
  - source: {kind: ConfigMap, name: serve, fieldPath: data.config}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2]
        options: {create: true}
