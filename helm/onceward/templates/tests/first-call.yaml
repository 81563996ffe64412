{{- /* Takes (list $ NAME ARGUMENT...). The pod's id makes the key new on every run. */}}
{{- define "onceward.testStep" -}}
{{- $ := first . }}
{{- $ca := and (include "onceward.tlsSecret" $) $.Values.tls.caKey -}}
- name: {{ index . 1 }}
  {{- include "onceward.container" $ | nindent 2 }}
  args: {{ concat (rest .) (list "--operation=helm-test" "--key=pod-$(POD_UID)") | toJson }}
  env:
    - name: POD_UID
      valueFrom:
        fieldRef:
          fieldPath: metadata.uid
    - name: ONCEWARD_URL
      value: {{ $.Values.tests.url | default (include "onceward.url" $) | quote }}
    - name: ONCEWARD_NAMESPACE
      value: {{ $.Values.tests.namespace | quote }}
    {{- if $.Values.auth.enabled }}
    - name: ONCEWARD_TOKEN
      valueFrom:
        secretKeyRef:
          name: {{ include "onceward.authSecret" $ | quote }}
          key: token
          {{- /* Without the key the test then fails at once, instead of never starting. */}}
          optional: true
    {{- end }}
    {{- if $ca }}
    - name: ONCEWARD_CA
      value: /etc/onceward/ca/{{ $.Values.tls.caKey }}
    {{- end }}
    {{- if $.Values.tests.clientCertSecret }}
    - name: ONCEWARD_CLIENT_CERT
      value: /etc/onceward/client/tls.crt
    - name: ONCEWARD_CLIENT_KEY
      value: /etc/onceward/client/tls.key
    {{- end }}
  volumeMounts:
    {{- if $ca }}
    - name: ca
      mountPath: /etc/onceward/ca
    {{- end }}
    {{- if $.Values.tests.clientCertSecret }}
    - name: client
      mountPath: /etc/onceward/client
    {{- end }}
{{- end -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "onceward.metadata" (list . "test" "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "onceward.pod" . | nindent 2 }}
  restartPolicy: Never
  {{- /* The image has no shell, and init containers run in order. */}}
  initContainers:
    {{- include "onceward.testStep" (list . "begin" "--attempt-id=$(POD_UID)" "--retention=1m") | nindent 4 }}
    {{- include "onceward.testStep" (list . "complete" "--attempt-id=$(POD_UID)") | nindent 4 }}
  containers:
    {{- include "onceward.testStep" (list . "lookup") | nindent 4 }}
  volumes:
    {{- if and (include "onceward.tlsSecret" .) .Values.tls.caKey }}
    - {{ include "onceward.secretVolume" (list "ca" (include "onceward.tlsSecret" .) .Values.tls.caKey) }}
    {{- end }}
    {{- with .Values.tests.clientCertSecret }}
    - {{ include "onceward.secretVolume" (list "client" . "tls.crt" "tls.key") }}
    {{- end }}
