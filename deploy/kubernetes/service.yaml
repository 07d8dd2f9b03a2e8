# Headless: the name has an address for each ready pod, and clients treat each as a replica.
apiVersion: v1
kind: Service
metadata:
  name: mixfeed
spec:
  clusterIP: None
  ports:
    - {name: grpc, port: 7447, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 7448, targetPort: metrics, appProtocol: http}
