{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
{{- $options := . }}
{{- $job := printf "job=%q" (include "onceward.job" $) }}
{{- $group := ($.Files.Get "files/alerts.yaml" | replace `job="onceward"` $job | fromYaml).groups | first }}
{{- $rules := list }}
{{- $unknown := .disabled }}
{{- range $group.rules }}
  {{- $unknown = without $unknown .alert }}
  {{- if not (has .alert $options.disabled) }}
    {{- $_ := replace "docs/runbook.md" $options.runbookUrl .annotations.runbook_url | set .annotations "runbook_url" }}
    {{- /* Alertmanager routes by this label. */}}
    {{- $_ := set .labels "namespace" $.Release.Namespace }}
    {{- $rules = append $rules . }}
  {{- end }}
{{- end }}
{{- with $unknown }}
  {{- fail (printf "monitoring.prometheusRule.disabled: there is no alert named %s" (first .)) }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "onceward.metadata" (list $ "monitoring" "") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: {{ $group.name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}
