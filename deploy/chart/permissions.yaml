# What each service account may do. Security context constraints are OpenShift's, and mean nothing elsewhere.

varve-operator:
  namespaced:
    - apiGroups: [storage.simplyblock.io]
      resources: [controlplanes, nfsexports, simplyblockdrivers, controlplaneops, operatorops, storageclusterops, storagedeviceops, storagepoolops]
      verbs: [get, list, watch, patch]
    - apiGroups: [storage.simplyblock.io]
      resources: [clusterdeploymentconfigs, storageclusters, storagenodes, storagepools]
      verbs: [get, list, watch, create, patch]
    - {apiGroups: [storage.simplyblock.io], resources: [clusterdeploymentconfigs], verbs: [update]}
    - apiGroups: [storage.simplyblock.io]
      resources: [replicationops, replicationpairs, replicationpolicies, storagesitedeployments]
      verbs: [get, list, watch, patch]
    - {apiGroups: [storage.simplyblock.io], resources: [testfailovers], verbs: [list, watch, patch, delete]}
    - {apiGroups: [storage.simplyblock.io], resources: [storagebackups], verbs: [list, watch, create, patch, delete]}
    - {apiGroups: [storage.simplyblock.io], resources: [storagedevices, storagenodeops], verbs: [get, list, watch, create, patch, delete]}
    - {apiGroups: [varve.io], resources: [shardgroups], verbs: [list, watch, create, patch, delete]}
    - apiGroups: [storage.simplyblock.io]
      resources:
        - clusterdeploymentconfigs/status
        - controlplaneops/status
        - controlplanes/status
        - operatorops/status
        - replicationops/status
        - replicationpairs/status
        - replicationpolicies/status
        - simplyblockdrivers/status
        - storagebackups/status
        - storageclusterops/status
        - storageclusters/status
        - storagedeviceops/status
        - storagedevices/status
        - storagenodeops/status
        - storagenodes/status
        - storagepoolops/status
        - storagepools/status
        - storagesitedeployments/status
        - testfailovers/status
      verbs: [patch]
    - {apiGroups: [storage.simplyblock.io], resources: [nfsexports/status, nfsexports/finalizers], verbs: [update]}
    - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, patch]}
    {{- if .Values.elastic.enabled }}
    - {apiGroups: [storage.deckhouse.io], resources: [elasticclusters, elasticstorageclasses], verbs: [list, watch, patch]}
    - {apiGroups: [storage.deckhouse.io], resources: [elasticclusters/status, elasticstorageclasses/status], verbs: [patch]}
    - {apiGroups: [storage.simplyblock.io], resources: [storageclusters, storagepools], verbs: [delete]}
    {{- end }}
    - {apiGroups: [varve.io], resources: [shardgroups/status], verbs: [patch]}
    # Some clusters ask for this of whoever makes an owner reference.
    - apiGroups: [storage.simplyblock.io]
      resources: [controlplaneops/finalizers, operatorops/finalizers, replicationpairs/finalizers, simplyblockdrivers/finalizers, storageclusters/finalizers, storagenodes/finalizers]
      verbs: [update]
    - {apiGroups: [apps], resources: [deployments/finalizers], resourceNames: [varve-operator], verbs: [update]}
    - {apiGroups: [apps], resources: [deployments], resourceNames: [varve-operator], verbs: [get]}
    - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, update, delete]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [openshift-service-ca.crt], verbs: [list, watch]}
    - {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch]}
    - apiGroups: [""]
      resources: [services]
      resourceNames:
        - varve-control-plane
        - varve-etcd
        {{- range until 9 }}
        - varve-control-plane-{{ . }}
        {{- end }}
      verbs: [delete]
    - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
    # Probes answer in their logs.
    - {apiGroups: [""], resources: [pods/log], verbs: [get]}
    - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, patch, delete]}
    - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list, watch, create, patch]}
    - {apiGroups: [apps], resources: [statefulsets], resourceNames: [varve-control-plane, varve-etcd], verbs: [delete]}
    - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch, create, patch, delete]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [varve-operator], verbs: [get, patch, update]}
    - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [nonroot-v2], verbs: [use]}
    {{- if .Values.certificates.clusterIssuer }}
    - {apiGroups: [cert-manager.io], resources: [certificates], verbs: [create, patch]}
    {{- end }}
  everywhere:
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
    - {apiGroups: [storage.simplyblock.io], resources: [persistentvolumeops], verbs: [get, list, watch, create, patch, delete]}
    - {apiGroups: [storage.simplyblock.io], resources: [replicationslots], verbs: [list, watch, create, patch, delete]}
    - apiGroups: [storage.simplyblock.io]
      resources: [storagebackupops, storagebackuppolicies, volumegroupsnapshotops]
      verbs: [get, list, watch, patch]
    - apiGroups: [storage.simplyblock.io]
      resources:
        - persistentvolumeops/status
        - replicationslots/status
        - storagebackupops/status
        - storagebackuppolicies/status
        - volumegroupsnapshotops/status
      verbs: [patch]
    {{- if .Values.hub }}
    - {apiGroups: [work.open-cluster-management.io], resources: [manifestworks], verbs: [get, list, create, patch, delete]}
    - {apiGroups: [view.open-cluster-management.io], resources: [managedclusterviews], verbs: [get, list, create, patch, delete]}
    {{- end }}
    {{- if .Values.elastic.enabled }}
    - {apiGroups: [varve.io], resources: [blockdevices], verbs: [list, watch]}
    {{- end }}
    {{- if .Values.pillar.enabled }}
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillaragents, pillarprotocols, pillarstores], verbs: [list, watch, patch]}
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillarstorageclasses, pillarvolumestates], verbs: [list, watch]}
    - apiGroups: [pillar-csi.bhyoo.com]
      resources: [pillaragents/status, pillarprotocols/status, pillarstorageclasses/status, pillarstores/status, pillarvolumestates/status]
      verbs: [patch]
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillarstorageclasses/finalizers], verbs: [update]}
    {{- end }}
    # To restore a backup or a group.
    - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, create]}
    - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents], verbs: [get, list]}
    - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshots, volumegroupsnapshotcontents], verbs: [get]}
    # The metrics API.
    - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1alpha2.metrics.simplyblock.io], verbs: [create, patch]}
    - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [list, watch]}
    # It labels the workers that a pool allows.
    - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
    - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch, create, delete]}
    - {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [get, list, watch, create, patch, delete]}
    - apiGroups: [apiextensions.k8s.io]
      resources: [customresourcedefinitions]
      resourceNames:
        - volumesnapshotclasses.snapshot.storage.k8s.io
        - volumegroupsnapshotclasses.groupsnapshot.storage.k8s.io
        - snapshotmetadataservices.cbt.storage.k8s.io
      verbs: [list, watch]
    - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, create, delete]}
    - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, create, delete]}
    - {apiGroups: [cbt.storage.k8s.io], resources: [snapshotmetadataservices], verbs: [get, create, delete]}
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingwebhookconfigurations]
      resourceNames: [varve-operator]
      verbs: [patch]
    # It makes those of the control plane's store and of restores, and locks one that it moves.
    - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch]}

# Shared with its sidecars.
varve-csi-controller:
  namespaced:
    - {apiGroups: [storage.simplyblock.io], resources: [storagenodes], verbs: [list, watch]}
    - {apiGroups: [storage.simplyblock.io], resources: [nfsexports], verbs: [get, create, patch, delete]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
    # The sidecar of csi-addons announces itself, under the name of its Deployment.
    - {apiGroups: [csiaddons.openshift.io], resources: [csiaddonsnodes], verbs: [get, watch, create, update]}
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  everywhere:
    - {apiGroups: [varve.io], resources: [volumestates], verbs: [get, list, create, delete]}
    - {apiGroups: [varve.io], resources: [volumestates/status], verbs: [update]}
    {{- if .Values.pillar.enabled }}
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillaragents, pillarprotocols, pillarstorageclasses, pillarstores], verbs: [get]}
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillarvolumestates], verbs: [get, list, create, delete]}
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillarvolumestates/status], verbs: [update]}
    {{- end }}
    - {apiGroups: [varve.io], resources: [volumereverts], verbs: [list, watch]}
    - {apiGroups: [varve.io], resources: [volumereverts/status], verbs: [patch]}
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
    - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
    - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
    - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
    - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [create, patch]}
    - {apiGroups: [storage.k8s.io], resources: [csinodes, storageclasses, volumeattributesclasses], verbs: [get, list, watch]}
    - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch]}
    - {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
    - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
    # The provisioner puts a finalizer on a snapshot while it restores it.
    - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update]}
    - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
    - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
    - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, list, watch]}
    - apiGroups: [groupsnapshot.storage.k8s.io]
      resources: [volumegroupsnapshotcontents]
      verbs: [get, list, watch, update, patch]
    - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents/status], verbs: [update, patch]}
    # The snapshot-metadata sidecar asks who its callers are, and what they may read.
    - {apiGroups: [cbt.storage.k8s.io], resources: [snapshotmetadataservices], verbs: [get]}
    - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
    - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}

varve-csi-node:
  namespaced:
    - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
    - {apiGroups: [storage.simplyblock.io], resources: [nfsexports], verbs: [get, list, watch]}
    - {apiGroups: [storage.simplyblock.io], resources: [nfsexports/status], verbs: [patch]}
  everywhere:
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
    {{- if .Values.pillar.enabled }}
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillarvolumestates], verbs: [get]}
    - {apiGroups: [pillar-csi.bhyoo.com], resources: [pillarvolumestates/status], verbs: [update]}
    {{- end }}

{{- if .Values.elastic.enabled }}
varve-inventory:
  namespaced:
    - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  everywhere:
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
    - {apiGroups: [varve.io], resources: [blockdevices], verbs: [list, create, patch, delete]}
{{- end }}

# Its pods are given no token, and so have no access to Kubernetes.
varve-storage-node:
  namespaced:
    - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}

varve-control-plane:
  namespaced:
    - {apiGroups: [""], resources: [secrets], resourceNames: [varve-keys], verbs: [get, patch]}
    # For the folder of its store, which belongs to root and has no SELinux label for containers.
    - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
