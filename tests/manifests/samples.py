"""Small manifests, written for these tests."""

import textwrap

ZONE = "us-central1-a"

RESERVATION = """\
apiVersion: compute.cnrm.cloud.google.com/v1beta1
kind: ComputeReservation
metadata:
  name: held
spec:
  zone: us-central1-a
  specificReservationRequired: true
  specificReservation:
    count: 2
    instanceProperties:
      machineType: n2-standard-4
"""
VM = """\
apiVersion: compute.cnrm.cloud.google.com/v1beta1
kind: ComputeInstance
metadata:
  name: driver
  labels:
    team: vision
spec:
  zone: us-central1-a
  machineType: n2-standard-4
  bootDisk:
    initializeParams:
      size: 20
      sourceImageRef:
        external: debian-cloud/debian-12
  networkInterface:
  - networkRef:
      name: default
  metadataStartupScript: |
    for f in ${FILES}; do
    \techo "${f:-é}"
    done
"""
CONSUMING = """\
  reservationAffinity:
    type: SPECIFIC_RESERVATION
    specificReservation:
      key: compute.googleapis.com/reservation-name
      values: [held]
"""
POOL = """\
apiVersion: container.cnrm.cloud.google.com/v1beta1
kind: ContainerNodePool
metadata:
  name: workers
spec:
  location: us-central1-a
  clusterRef:
    name: train
  nodeCount: 2
  nodeConfig:
    machineType: e2-standard-4
"""
TPU = """\
apiVersion: tpu.cnrm.cloud.google.com/v1alpha1
kind: TPUVirtualMachine
metadata:
  name: chips
spec:
  location: us-central1-a
  acceleratorType: v5p-8
  runtimeVersion: v2-alpha-tpuv5
"""
NODE = """\
apiVersion: tpu.cnrm.cloud.google.com/v1alpha1
kind: TPUNode
metadata:
  name: legacy
spec:
  zone: us-central1-b
  acceleratorType: v3-8
  tensorflowVersion: 2.10
  cidrBlock: 10.2.0.0/29
  schedulingConfig:
    preemptible: true
"""
PULUMI = """\
name: research
runtime: yaml
config:
  google-native:zone: us-central1-b
  size:
    type: string
    default: "8"
variables:
  shape: v3-${size}
resources:
  data:
    type: google-native:storage/v1:Bucket
  legacy:
    type: google-native:tpu/v1:Node
    properties:
      acceleratorType: ${shape}
      tensorflowVersion: 2.10
      cidrBlock: 10.2.0.0/29
      schedulingConfig:
        preemptible: true
"""


def joined(*documents):
    return "---\n".join(documents)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def annotated(text, name, value):
    annotation = f'  annotations:\n    cnrm.cloud.google.com/{name}: "{value}"\n'
    return edited(text, "metadata:\n", f"metadata:\n{annotation}")


def listed(*documents):
    items = ["- " + textwrap.indent(each, "  ")[2:] for each in documents]
    return "apiVersion: v1\nkind: List\nitems:\n" + "".join(items)
