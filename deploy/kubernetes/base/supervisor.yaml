# There is one. While it is down, the gateways go on serving.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vlplat-supervisor
spec:
  replicas: 1
  serviceName: vlplat-supervisor
  selector:
    matchLabels: {app.kubernetes.io/component: supervisor}
  template:
    metadata:
      labels: {app.kubernetes.io/component: supervisor}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set VLPLAT_* variables
      terminationGracePeriodSeconds: 75 # more than VLPLAT_DRAIN_TIMEOUT
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: supervisor
          image: vlplat
          args: [supervisor, --host, 0.0.0.0, --actor-port, "9998"]
          ports:
            - {name: api, containerPort: 9997}
            - {name: cluster, containerPort: 9998}
          env:
            - {name: VLPLAT_TOKEN, valueFrom: {secretKeyRef: {name: vlplat, key: token}}}
            - {name: VLPLAT_API_KEY, valueFrom: {secretKeyRef: {name: vlplat, key: admin-key}}}
          # Not /ready: with no model running, nobody could reach it to launch one.
          startupProbe: {httpGet: {path: /health, port: api}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /health, port: api}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: api}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data} # state.db: back it up. SQLite needs a block volume, not NFS.
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vlplat-supervisor
spec:
  selector: {app.kubernetes.io/component: supervisor}
  ports:
    - {name: api, port: 9997}
    - {name: cluster, port: 9998}
