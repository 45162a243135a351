apiVersion: batch/v1
kind: CronJob
metadata:
  name: trueup
spec:
  # Keep the job's compare.every equal to this period, or the sample skips some ids.
  schedule: "17 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  # A run that is an hour late is skipped, so that it does not run into peak hours.
  startingDeadlineSeconds: 3600
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 7
  jobTemplate:
    spec:
      # For all attempts together.
      activeDeadlineSeconds: 14400
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # A drain, a preemption or an eviction for node pressure says nothing about the run, so it
          # is not counted as an attempt. An eviction for the pod's own storage limit lacks this condition.
          - action: Ignore
            onPodConditions:
              - type: DisruptionTarget
                status: "True"
          # Only exit 3 (incomplete) is retried. Drift (1), an invalid job (2) and a kill for
          # memory (137) would recur.
          - action: FailJob
            onExitCodes:
              containerName: trueup
              operator: NotIn
              values: [3]
      template:
        spec:
          restartPolicy: Never
          # After SIGTERM, a run finishes its in-flight writes and stores its report.
          terminationGracePeriodSeconds: 120
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            # It has no effect on many shared volumes, such as NFS: make those writable for this user.
            fsGroup: 65532
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: trueup
              image: trueup
              args: [audit, /etc/trueup/jobs/job.toml]
              # Each run writes reports/NAME/RUN_ID below this.
              workingDir: /var/lib/trueup
              env:
                - name: TMPDIR
                  value: /scratch
                # Temporary files have no directory entry, so the kubelet does not count them against
                # sizeLimit, and trueup enforces this limit itself. Keep it below sizeLimit: the rest
                # is for a report that waits for its upload.
                - name: TRUEUP_SCRATCH_LIMIT
                  value: 18GiB
              resources:
                requests:
                  cpu: "1"
                  memory: 1Gi
                  ephemeral-storage: 2Gi
                limits:
                  cpu: "2"
                  memory: 1Gi
                  ephemeral-storage: 21Gi
              # Shows the verdict of a failed run in `kubectl describe pod`.
              terminationMessagePolicy: FallbackToLogsOnError
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: job
                  mountPath: /etc/trueup/jobs
                  readOnly: true
                - name: secrets
                  mountPath: /etc/trueup/secrets
                  readOnly: true
                - name: reports
                  mountPath: /var/lib/trueup/reports
                - name: scratch
                  mountPath: /scratch
          volumes:
            - name: job
              configMap:
                name: trueup-job
            - name: secrets
              secret:
                secretName: trueup
                defaultMode: 0440
            - name: reports
              persistentVolumeClaim:
                claimName: trueup-reports
            # On disk: in memory, what the join spills would count against the memory limit.
            - name: scratch
              emptyDir:
                sizeLimit: 20Gi
