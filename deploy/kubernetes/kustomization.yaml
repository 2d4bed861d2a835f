# Make the secret first, as docs/deploying.md shows. Then:
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml]

images:
  - name: lob-streamer
    newName: lob-streamer # your registry's name for the image of deploy/Dockerfile
    newTag: 0.3.0

configMapGenerator:
  - name: lob-streamer
    literals:
      - STREAMER_BROKERS=kafka:9092
      - STREAMER_TOPIC=lob.books
      - STREAMER_STORE=s3://your-bucket/lob-streamer
      - STREAMER_KEEP_GB=50
      - AWS_DEFAULT_REGION=us-east-1
