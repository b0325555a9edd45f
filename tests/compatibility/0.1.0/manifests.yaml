# A TPUVirtualMachine cannot express: ttl.
# Those are in the annotation tpukit/extra, which only tpukit reads.
apiVersion: tpu.cnrm.cloud.google.com/v1alpha1
kind: TPUVirtualMachine
metadata:
  name: node
  labels:
    team: vision
  annotations:
    tpukit/extra: '{"ttl": "2h"}'
    tpukit/implied: '{"runtimeVersion": "v2-alpha-tpuv6e", "metadata": {}}'
spec:
  projectRef:
    external: emulated-project
  location: us-east5-a
  acceleratorType: v6e-16
  runtimeVersion: v2-alpha-tpuv6e
  schedulingConfig:
    spot: true
  networkConfig:
    enableExternalIPs: true
  tags:
  - ssh
  metadata:
    startup-script: echo up
---
# A TPUVirtualMachine cannot express: queued, slices.
# Those are in the annotation tpukit/extra, which only tpukit reads.
apiVersion: tpu.cnrm.cloud.google.com/v1alpha1
kind: TPUVirtualMachine
metadata:
  name: request
  labels:
    team: vision
  annotations:
    tpukit/extra: '{"queued": true, "slices": 2}'
    tpukit/implied: '{"runtimeVersion": "v2-alpha-tpuv6e", "metadata": {}}'
spec:
  projectRef:
    external: emulated-project
  location: us-east5-a
  acceleratorType: v6e-16
  runtimeVersion: v2-alpha-tpuv6e
  schedulingConfig:
    spot: true
  networkConfig:
    enableExternalIPs: true
  tags:
  - ssh
  metadata:
    startup-script: echo up
---
# A TPUVirtualMachine cannot express: ttl, via.
# Those are in the annotation tpukit/extra, which only tpukit reads.
# This TPU is on Compute Engine, where only tpukit would create it from this.
apiVersion: tpu.cnrm.cloud.google.com/v1alpha1
kind: TPUVirtualMachine
metadata:
  name: on-compute
  annotations:
    tpukit/extra: '{"ttl": "3h", "via": "compute"}'
spec:
  projectRef:
    external: emulated-project
  location: us-east5-a
  acceleratorType: v6e-4
  networkConfig:
    enableExternalIPs: true
---
# A TPUVirtualMachine cannot express: via.
# Those are in the annotation tpukit/extra, which only tpukit reads.
# This TPU is on Compute Engine, where only tpukit would create it from this.
apiVersion: tpu.cnrm.cloud.google.com/v1alpha1
kind: TPUVirtualMachine
metadata:
  name: slice
  annotations:
    tpukit/extra: '{"via": "compute"}'
spec:
  projectRef:
    external: emulated-project
  location: us-east5-a
  acceleratorType: v6e-16
  networkConfig:
    enableExternalIPs: true
---
apiVersion: compute.cnrm.cloud.google.com/v1beta1
kind: ComputeInstance
metadata:
  name: vm
  annotations:
    tpukit/implied: '{"disks": {"0": {"initializeParams": {"sourceImage": "projects/debian-cloud/global/images/family/debian-12"}}}, "networkInterfaces": [{"network": "default", "accessConfigs": [{"name": "External NAT", "type": "ONE_TO_ONE_NAT"}]}]}'
spec:
  zone: us-east5-a
  machineType: e2-small
  bootDisk:
    autoDelete: true
    initializeParams:
      sourceImageRef:
        external: projects/debian-cloud/global/images/family/debian-12
      size: 50
  networkInterface:
  - networkRef:
      external: default
    accessConfig:
    - {}
---
apiVersion: compute.cnrm.cloud.google.com/v1beta1
kind: ComputeReservation
metadata:
  name: held
spec:
  zone: us-east5-a
  specificReservation:
    count: 2
    instanceProperties:
      machineType: n2-standard-2
  specificReservationRequired: true
---
# The spec does not say where its cluster is, so location is a guess.
apiVersion: container.cnrm.cloud.google.com/v1beta1
kind: ContainerNodePool
metadata:
  name: pool
  annotations:
    tpukit/implied: '{"location": "us-east5-a"}'
spec:
  clusterRef:
    external: train
  location: us-east5-a
  nodeLocations:
  - us-east5-a
  initialNodeCount: 4
  nodeConfig:
    machineType: ct6e-standard-4t
    taint:
    - key: tpu
      value: 'yes'
      effect: NO_SCHEDULE
  placementPolicy:
    tpuTopology: '4x4'
    type: COMPACT
