{{- /* One port speaks gRPC and HTTP/1.1, so a mesh must not be told that it is only one of them. */ -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "onceward.metadata" (list . "server" "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "onceward.selector" (list . "server") | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.service.port }}
      targetPort: api
---
# Metrics are here alone, so that they are scraped once and never reach a load balancer.
apiVersion: v1
kind: Service
metadata:
  {{- include "onceward.metadata" (list . "headless" "-headless") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "onceward.selector" (list . "server") | nindent 4 }}
  ports:
    - name: api
      port: 50051
      targetPort: api
    - name: metrics
      port: 9464
      targetPort: metrics
