{{- if and (not .Values.scheduler.enabled) (eq .Values.schedulerName "rota") }}
{{- fail "with scheduler.enabled=false, set schedulerName to a scheduler that the cluster has, such as default-scheduler" }}
{{- end }}
{{- if and .Values.scheduler.enabled (eq .Values.schedulerName "default-scheduler") }}
{{- fail "two schedulers would be named default-scheduler: set scheduler.enabled=false" }}
{{- end }}
{{- if and .Values.scheduler.enabled (not .Values.scheduler.leaderElection) (gt (int .Values.scheduler.replicas) 1) }}
{{- fail "scheduler.leaderElection=false needs scheduler.replicas=1" }}
{{- end }}
{{- if and .Values.plainPods.namespaces (not .Values.scheduler.enabled) }}
{{- fail "plainPods.namespaces needs scheduler.enabled=true: no other scheduler can reach the extender" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "rota.metadata" (list . "rota-scheduler") }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels: {{ include "rota.selector" "scheduler" }}
  template:
    metadata:
      labels:
        {{- include "rota.podLabels" (list . "scheduler") | nindent 8 }}
      {{- $checksum := include (print .Template.BasePath "/scheduler-config.yaml") . | sha256sum }}
      annotations: {{ merge (dict "checksum/config" $checksum) .Values.podAnnotations | toJson }}
    spec:
      {{- include "rota.podSpec" (list . "scheduler") | nindent 6 }}
      containers:
        - name: extender
          {{- include "rota.image" (list .Values.image .Chart.AppVersion) | nindent 10 }}
          command: [python, -m, rota_scheduler.extender]
          env:
            {{- include "rota.commonEnv" . | nindent 12 }}
            - {name: ROTA_HOOK_PORT, value: "8080"}
            - {name: ROTA_PLAN_PORT, value: "8443"}
            - {name: ROTA_METRICS_PORT, value: "9091"}
            - {name: ROTA_PLAIN_POD_NAMESPACES, value: {{ toJson .Values.plainPods.namespaces | quote }}}
            - {name: ROTA_MAX_SNAPSHOT_MIB, value: {{ toJson .Values.extender.maxSnapshotMiB | quote }}}
            - {name: ROTA_PLAN_TIMEOUT_SECONDS, value: {{ toJson .Values.extender.planTimeoutSeconds | quote }}}
          ports:
            # Bound to loopback, so only this pod's kube-scheduler reaches it.
            - {name: hooks, containerPort: 8080}
            - {name: plan, containerPort: 8443}
            - {name: metrics, containerPort: 9091}
          {{- include "rota.probes" . | nindent 10 }}
          {{- include "rota.containerSecurity" . | nindent 10 }}
          resources: {{ toJson .Values.extender.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
        {{- if .Values.scheduler.enabled }}
        - name: kube-scheduler
          {{- /* Clouds add a suffix to the version, as in v1.33.2-gke.1, that no upstream image has. */}}
          {{- $version := regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version }}
          {{- include "rota.image" (list .Values.scheduler.image $version) | nindent 10 }}
          command: [kube-scheduler]
          args:
            - --config=/etc/rota/scheduler.yaml
            - --bind-address=0.0.0.0
            - --secure-port=10259
            - --logging-format=json
          ports:
            - {name: scheduler, containerPort: 10259}
          livenessProbe:
            httpGet: {path: /healthz, port: scheduler, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{- /* kube-scheduler has had /readyz since 1.31. */}}
            httpGet: {path: {{ ternary "/readyz" "/healthz" (semverCompare ">=1.31.0" $version) }}, port: scheduler, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "rota.containerSecurity" . | nindent 10 }}
          resources: {{ toJson .Values.scheduler.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/rota, readOnly: true}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        {{- if .Values.scheduler.enabled }}
        - {name: config, configMap: {name: rota-scheduler}}
        {{- end }}
