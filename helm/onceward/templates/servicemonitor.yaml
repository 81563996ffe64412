{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "onceward.metadata" (list $ "monitoring" "") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "onceward.selector" (list $ "headless") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .interval }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "onceward.job" $ | quote }}
{{- end }}
{{- end }}
