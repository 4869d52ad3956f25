# Others reach the gateways alone. Nothing limits what leaves: workers download, and gateways fetch images.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vlplat-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: gateway}
  ingress:
    - ports: [{port: 9997}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vlplat-supervisor
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: supervisor}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: vlplat}
      ports: [{port: 9997}, {port: 9998}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vlplat-worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: worker}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: vlplat}
      ports: [{port: 9800, endPort: 9863}]
