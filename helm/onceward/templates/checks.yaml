{{- /* Refuses values that would let a request run twice, or that would be silently ignored. */ -}}
{{- $name := include "onceward.name" . }}
{{- $database := .Values.database }}

{{- if $database.existingSecret }}
  {{- with lookup "v1" "Secret" .Release.Namespace $database.existingSecret }}
    {{- $url := get (.data | default dict) $database.secretKey | b64dec | trim | lower }}
    {{- if not $url }}
      {{- fail (printf "the Secret %s has no URL under %q: set database.secretKey" $database.existingSecret $database.secretKey) }}
    {{- else if hasPrefix "sqlite:" $url }}
      {{- fail "replicas cannot share SQLite: leave database.existingSecret empty to get one replica with a volume" }}
    {{- end }}
  {{- end }}
{{- else if or .Values.autoscaling.enabled (gt (include "onceward.replicas" . | int) 1) }}
  {{- fail "SQLite serves one replica: set database.existingSecret for more replicas or for autoscaling" }}
{{- end }}

{{- $otherKind := ternary "Deployment" "StatefulSet" (empty $database.existingSecret) }}
{{- if and .Release.IsUpgrade (not $database.abandonKeys) (lookup "apps/v1" $otherKind .Release.Namespace $name) }}
  {{- fail "this upgrade moves between SQLite and a database, so every key would be left behind: keep database.existingSecret as it was, or set database.abandonKeys=true" }}
{{- end }}

{{- range .Values.extraEnv }}
  {{- if eq .name "ONCEWARD_DATABASE_URL" }}
    {{- fail "extraEnv cannot set ONCEWARD_DATABASE_URL: use database.existingSecret" }}
  {{- end }}
{{- end }}

{{- with .Values.auth }}
  {{- if and (not .enabled) (or .existingSecret .tokens) }}
    {{- fail "auth.existingSecret and auth.tokens need auth.enabled=true" }}
  {{- else if and .existingSecret .tokens }}
    {{- fail "set auth.existingSecret or auth.tokens, not both" }}
  {{- end }}
{{- end }}

{{- if and .Values.tls.existingSecret .Values.tls.certManager.issuerRef }}
  {{- fail "set tls.existingSecret or tls.certManager.issuerRef, not both" }}
{{- else if and .Values.tls.clientCASecret (not (include "onceward.tlsSecret" .)) }}
  {{- fail "tls.clientCASecret needs tls.existingSecret or tls.certManager.issuerRef" }}
{{- end }}

{{- if not (regexMatch "^[a-z]" $name) }}
  {{- fail "a Service's name must start with a letter: pick another release name, or set fullnameOverride" }}
{{- end }}

{{- with .Values.autoscaling }}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
    {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
  {{- end }}
{{- end }}
