apiVersion: apps/v1
kind: Deployment
metadata:
  name: vlplat-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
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
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      containers:
        - name: gateway
          image: vlplat
          args: [gateway, --join, "http://vlplat-supervisor:9997", --host, 0.0.0.0]
          ports:
            - {name: api, containerPort: 9997}
          env:
            - {name: VLPLAT_TOKEN, valueFrom: {secretKeyRef: {name: vlplat, key: token}}}
            - {name: VLPLAT_API_KEY, valueFrom: {secretKeyRef: {name: vlplat, key: admin-key}}}
          # Not /ready: with no model running, nobody could reach it to launch one.
          startupProbe: {httpGet: {path: /health, port: api}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /health, port: api}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: api}, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            preStop: # new connections come until every node has heard that it is going
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi} # it holds up to 512 MiB of bodies, and copies of them
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
# What users call.
apiVersion: v1
kind: Service
metadata:
  name: vlplat
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: api, port: 9997}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vlplat-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
