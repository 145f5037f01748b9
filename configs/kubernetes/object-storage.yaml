# trainer k8s sft --model Qwen/Qwen3-4B --data s3://bucket/chats/ --out s3://bucket/runs/chats --image trainer:cuda-datacenter --gpus 8 --nodes 2 --env-from-secret store-keys
apiVersion: v1
kind: Service
metadata:
  name: trainer-sft
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: trainer-sft
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: trainer-sft
  ports:
  - name: rendezvous
    port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer-sft
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: trainer-sft
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  successPolicy:
    rules:
    - succeededIndexes: '0'
  backoffLimit: 6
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
        app.kubernetes.io/instance: trainer-sft
    spec:
      restartPolicy: Never
      subdomain: trainer-sft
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
        image: trainer:cuda-datacenter
        args:
        - sft
        - --model=Qwen/Qwen3-4B
        - --data=s3://bucket/chats/
        - --out=s3://bucket/runs/chats
        - --nodes=2
        - --processes=8
        - --master-addr=trainer-sft-0.trainer-sft
        envFrom:
        - secretRef:
            name: store-keys
        env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: huggingface
              key: token
              optional: true
        - name: TRAINER_POD_DISK
          value: 213674622976:/cache:/tmp
        resources:
          requests:
            cpu: 32
            memory: 128Gi
            ephemeral-storage: 199Gi
            nvidia.com/gpu: 8
          limits:
            cpu: 32
            memory: 128Gi
            ephemeral-storage: 199Gi
            nvidia.com/gpu: 8
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: cache
          mountPath: /cache
        - name: tmp
          mountPath: /tmp
        - name: shm
          mountPath: /dev/shm
      volumes:
      - name: cache
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
