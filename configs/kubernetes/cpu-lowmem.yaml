# trainer k8s lora --preset offload --image trainer:cpu-lowmem --memory 2GiB --cache-claim trainer-cache
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer-lora
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: trainer-lora
spec:
  backoffLimit: 3
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        containerName: trainer
        operator: In
        values:
        - 2
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: Ignore
      onExitCodes:
        containerName: trainer
        operator: In
        values:
        - 75
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainer
        app.kubernetes.io/instance: trainer-lora
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: trainer
        image: trainer:cpu-lowmem
        args:
        - lora
        - --preset=offload
        env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: huggingface
              key: token
              optional: true
        - name: TRAINER_POD_DISK
          value: 2147483648:/tmp
        - name: NVIDIA_VISIBLE_DEVICES
          value: void
        resources:
          requests:
            cpu: 2
            memory: 2Gi
            ephemeral-storage: 2Gi
          limits:
            cpu: 2
            memory: 2Gi
            ephemeral-storage: 2Gi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: data
          mountPath: /data
          readOnly: true
        - name: output
          mountPath: /output
        - name: cache
          mountPath: /cache
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: trainer-data
      - name: output
        persistentVolumeClaim:
          claimName: trainer-lora-output
      - name: cache
        persistentVolumeClaim:
          claimName: trainer-cache
      - name: tmp
        emptyDir: {}
