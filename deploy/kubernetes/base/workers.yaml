# A worker's name comes from its hostname and its home, and a StatefulSet keeps both.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vlplat-worker
spec:
  replicas: 2
  serviceName: vlplat-worker
  podManagementPolicy: Parallel
  # A pod is ready before its models have loaded, so a rolling update could stop every replica at once.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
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
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: worker}
      containers:
        # It has no HTTP, and so no probe. It watches its replicas, and the supervisor watches it.
        - name: worker
          image: vlplat
          args: [worker, --join, "http://vlplat-supervisor:9997", --host, 0.0.0.0, --advertise, $(POD_IP), --ports, 9800-9863]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: VLPLAT_TOKEN, valueFrom: {secretKeyRef: {name: vlplat, key: token}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: vlplat, key: hf-token, optional: true}}}
          resources: # a replica uses one worker's GPUs, so `--tp 4` needs 4 here
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}} # for NCCL
  volumeClaimTemplates:
    - metadata: {name: data} # the downloads, twice over during an update
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 300Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vlplat-worker
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: worker}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vlplat-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
