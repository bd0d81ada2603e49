# Runs paper_multinode.yaml as a KubeRay job. Read docs/status.md#status before you rely on this example.
#
# It assumes a ReadWriteMany claim named `shared`, and an image that has verl, vLLM and orarl.
#
#   orarl recipes kuberay/rayjob --out .
#   kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orarl-paper
spec:
  entrypoint: python -m verl.trainer.main_ppo --config-name paper_multinode
  backoffLimit: 2  # a retry resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps verl's workers off the head
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: 8, memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: shared}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
