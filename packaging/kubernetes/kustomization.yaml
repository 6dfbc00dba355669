apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: strew
resources: [tracker.yaml, peer.yaml, node-reader.yaml]
# components: [mirror, srv]
configMapGenerator:
  - {name: strew-node-settings, files: [node-settings.sh]}
images:
  # Name the image that you have built from packaging/Dockerfile and pushed.
  - {name: strew, newName: strew, newTag: 0.2.0}
