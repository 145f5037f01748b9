# trainer k8s gpt --preset rtx3090_8h --image trainer:cuda-consumer
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer-gpt
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: trainer-gpt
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
        app.kubernetes.io/instance: trainer-gpt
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
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
      containers:
      - name: trainer
        image: trainer:cuda-consumer
        args:
        - gpt
        - --preset=rtx3090_8h
        env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: huggingface
              key: token
              optional: true
        - name: TRAINER_POD_DISK
          value: 10737418240:/cache:/tmp
        resources:
          requests:
            cpu: 4
            memory: 16Gi
            ephemeral-storage: 10Gi
            nvidia.com/gpu: 1
          limits:
            cpu: 4
            memory: 16Gi
            ephemeral-storage: 10Gi
            nvidia.com/gpu: 1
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
        - name: shm
          mountPath: /dev/shm
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: trainer-data
      - name: output
        persistentVolumeClaim:
          claimName: trainer-gpt-output
      - name: cache
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
