# A template: validated against Kubernetes' schemas, but never run on a cloud.
# Trains on two pods with a GPU each. Set the image and the claim, then: kubectl apply --filename=job.yaml
# In a shared cluster, add a NetworkPolicy that admits only the job's own pods: JAX's mutual TLS (docs/training.md)
# covers the coordinator, but not the collectives.
# The coordinator is explicit, because --coordinator=auto needs jax[k8s] in the image and access to the Kubernetes API.
apiVersion: v1
kind: Service
metadata:
  name: gsat
spec:
  clusterIP: None  # only gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: gsat
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gsat
spec:
  completionMode: Indexed
  completions: 2  # as parallelism and --num_processes
  parallelism: 2
  backoffLimit: 20  # when one pod goes the others fail too; their replacements resume
  podFailurePolicy:
    rules:
      - action: Ignore  # pre-empted
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      subdomain: gsat
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: train
          image: YOUR_REGISTRY/gsat-jax:0.1.0  # built from the Dockerfile beside this file
          args:
            - launch.train
            - --data=/job/my_data
            - --workdir=/job/runs/mine
            - --coordinator=gsat-0.gsat:8476
            - --num_processes=2
            - --process_id=$(INDEX)
            - --worker_count=2  # 2 fewer than the CPU request; the default counts the node's cores
          env:
            - name: JAX_COORDINATOR_BIND_ADDRESS  # the pod's own name may not resolve yet as it starts
              value: 0.0.0.0:8476
            - name: INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts: [{name: job, mountPath: /job}]
      volumes:
        - name: job
          persistentVolumeClaim: {claimName: gsat}  # ReadWriteMany, with the data directory in it
