apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cronjob.yaml
  - reports.yaml
  - ../../jobs
images:
  - name: trueup
    newName: registry.example.com/trueup # where you pushed the image
    newTag: 0.1.0
labels:
  - pairs:
      app.kubernetes.io/name: trueup
    includeTemplates: true
