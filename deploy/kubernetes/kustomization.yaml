# kubectl create secret generic lob-streamer --from-literal=STREAMER_TOKEN="$(openssl rand -hex 16)"
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [store.yaml, deployment.yaml, service.yaml]

images:
  - name: lob-streamer
    newName: lob-streamer # your registry's name for the image of deploy/Dockerfile
    newTag: 0.1.0

configMapGenerator:
  - name: lob-streamer
    literals:
      - STREAMER_BROKERS=kafka:9092
      - STREAMER_TOPIC=lob.books
      - STREAMER_KEEP_GB=50
