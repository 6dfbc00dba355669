apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: strew
resources: [tracker.yaml, peer.yaml]
# components: [mirror]
images:
  # Name the image that you have built from packaging/Dockerfile and pushed.
  - {name: strew, newName: strew, newTag: 0.2.0}
