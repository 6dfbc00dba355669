# Turns the mirror on. ../kustomization.yaml names it among its components.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: StatefulSet, name: strew-tracker}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--mirror-hf=https://huggingface.co"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--mirror-registry=docker.io,ghcr.io,quay.io,registry.k8s.io"}
  # The node's container runtime comes over loopback, and pods come to the node's address.
  - target: {kind: DaemonSet, name: strew-peer}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--mirror=0.0.0.0:7442"}
      - {op: add, path: /spec/template/spec/containers/0/ports/-, value: {name: mirror, containerPort: 7442}}
