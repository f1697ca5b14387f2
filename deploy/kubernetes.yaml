# Four ranks as an Indexed Job, for Kubernetes 1.27 or later. Put in your image and command, then:
#
#   openssl rand -hex 32 | kubectl create secret generic all-reduce --from-file=token=/dev/stdin
#   kubectl apply -f deploy/kubernetes.yaml

# Headless: it gives each pod the name JOB-INDEX.SERVICE.
apiVersion: v1
kind: Service
metadata:
  name: all-reduce
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # Ranks must find each other before any can be ready.
  selector:
    batch.kubernetes.io/job-name: all-reduce
---
apiVersion: batch/v1
kind: Job
metadata:
  name: all-reduce
spec:
  completionMode: Indexed
  completions: 4  # Keep this, parallelism and HCOMM_SIZE equal.
  parallelism: 4
  backoffLimit: 0  # One new pod cannot take a lost rank's place.
  template:
    spec:
      subdomain: all-reduce
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image  # With hcomm and your program.
          command: [python, examples/all_reduce.py]
          env:
            - name: HCOMM_SIZE
              value: "4"
            - name: HCOMM_ROOT
              value: all-reduce-0.all-reduce:29400
            - name: HCOMM_TOKEN
              valueFrom:
                secretKeyRef:
                  name: all-reduce
                  key: token
            # The Job's uid keeps out pods that linger from an earlier Job of the same name.
            - name: HCOMM_RUN_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
