apiVersion: apps/v1
{{ include "disagg.metadata" (dict "root" . "kind" "Deployment" "suffix" "operator") }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "disagg.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "disagg.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: operator
          image: {{ .Values.images.control | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [disagg]
          args:
            - operator
            - --host=$(POD_IP)
            - --port=8080
            - --identity=$(POD_NAME)
            - --home-namespace={{ .Release.Namespace }}
            - --resync-seconds={{ .Values.resyncSeconds }}
            - --control-image={{ .Values.images.control }}
            - --worker-image={{ .Values.images.worker }}
            - --cuda-worker-image={{ .Values.images.cudaWorker }}
            - --image-pull-policy={{ .Values.imagePullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            {{- if eq (include "disagg.isOpenShift" .) "true" }}
            - --openshift
            {{- end }}
            {{- if eq .Values.scope "namespace" }}
            - --namespace={{ .Release.Namespace }}
            - --router-service-account={{ .Release.Name }}-router
            {{- else }}
            - --router-cluster-role={{ .Release.Name }}-router
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            # A node that is busy starting pods can starve it for a while. A restart would not help.
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
