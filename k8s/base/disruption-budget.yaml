# Losing the head cuts every stream, so a node drain waits until the head has been moved.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dovetail-head
spec:
  # Only a whole minAvailable works for pods whose owner, a RayCluster, has no scale subresource.
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: dovetail
      ray.io/node-type: head # KubeRay sets this label.
