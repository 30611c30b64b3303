apiVersion: ray.io/v1
kind: RayService
metadata:
  name: dovetail
spec:
  # After an upgrade, the old cluster stays this long for its streams to finish.
  rayClusterDeletionDelaySeconds: 150
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      # KubeRay runs the autoscaler as a second container of the head pod.
      resources:
        requests: {cpu: 500m, memory: 512Mi}
        limits: {cpu: 500m, memory: 512Mi}
      volumeMounts:
        - name: autoscaler-token
          mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          readOnly: true
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Engines ask for CPUs, so none lands beside the ingress.
        object-store-memory: "268435456"
      template:
        metadata:
          labels: &labels
            app.kubernetes.io/part-of: dovetail
          annotations:
            # Losing the head cuts every stream.
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          terminationGracePeriodSeconds: &grace 180
          enableServiceLinks: false
          # The pod's service account can patch pods and RayClusters. Only the autoscaler needs that.
          automountServiceAccountToken: false
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          volumes:
            - &cache
              name: cache
              persistentVolumeClaim:
                claimName: dovetail-cache
            - name: autoscaler-token
              projected:
                sources:
                  - serviceAccountToken: {path: token}
                  - configMap:
                      name: kube-root-ca.crt
                      items: [{key: ca.crt, path: ca.crt}]
          containers:
            - name: ray
              image: dovetail
              securityContext: *unprivileged
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {memory: 6Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
              env: &env
                # Serve may run the application builder on any pod, and the key is read there.
                - name: DOVETAIL_API_KEY
                  valueFrom:
                    secretKeyRef: {name: dovetail-secrets, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: dovetail-secrets, key: hub-token, optional: true}
                # How long Ray outlives SIGTERM: above drain_timeout_s, below the grace period.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "170"}
                - {name: RAY_worker_niceness, value: "0"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # HAProxy in the place of Serve's Python proxy, and gRPC between the deployments.
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "1073741824"}
                # An update reloads HAProxy, and the old process cuts its streams after this long.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                # A frozen replica has nothing to drain, and holds the pod that its successor needs.
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                # Has the ingress bound a request's headers, and ignore an offer of HTTP/2.
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: dovetail_serve.cluster.connections.install
              # Ray's own health. /health is 503 with no engine, which is no reason to restart a pod.
              startupProbe: &startup
                httpGet: &ray-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &liveness
                httpGet: *ray-health
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe:
                httpGet: *ray-health
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 6

    workerGroupSpecs:
      - groupName: engine
        minReplicas: 0 # Pods follow the engine replicas, whose floor is min_replicas.
        # A ceiling that max_replicas stays under. KubeRay does not apply an edit of this alone.
        maxReplicas: 100
        rayStartParams:
          object-store-memory: "268435456"
        template:
          metadata:
            labels: *labels
          spec:
            terminationGracePeriodSeconds: *grace
            enableServiceLinks: false
            automountServiceAccountToken: false
            securityContext: *non-root
            volumes: [*cache]
            containers:
              - name: ray
                image: dovetail
                securityContext: *unprivileged
                volumeMounts: *mounts
                env: *env
                startupProbe: *startup
                livenessProbe: *liveness
                # Set no readinessProbe. KubeRay's own asks for a proxy, which these pods lack, and
                # its failing is all that keeps them out of dovetail-serve-svc.
