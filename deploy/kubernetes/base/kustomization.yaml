# A supervisor, two gateways and two workers with a GPU each. docs/deploy.md has the steps, and makes the
# Secret `vlplat` that they read.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: vlplat
resources: [supervisor.yaml, gateways.yaml, workers.yaml, network.yaml]
labels:
  - pairs: {app.kubernetes.io/name: vlplat}
    includeSelectors: true
images: # build deploy/Dockerfile, push it, and name it here
  - {name: vlplat, newName: registry.example.com/vlplat, newTag: cuda}
