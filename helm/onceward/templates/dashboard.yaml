{{- with .Values.monitoring.dashboard }}
{{- if .enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "onceward.metadata" (list $ "monitoring" "-dashboard") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  onceward.json: {{ $.Files.Get "files/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
{{- end }}
