"""ContainerNodePool."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tpukit._formats import references as refs
from tpukit._formats.documents import Document
from tpukit._formats.format import COMMON, PASSING, RESOURCE_ID, Format, scope, tag
from tpukit._formats.mapping import FREE, REQUIRED, SAME, Json, Refused, Row, same
from tpukit._model import pool, rules
from tpukit._model.fields import Fields, Table
from tpukit._model.pool import PoolDescription
from tpukit._model.pool_fields import POOL_FIELDS

_STATE: Table = {
    **POOL_FIELDS,
    "cluster": str,
    "location": str,
    "namePrefix": str,
    "nodeCount": int,
}
_TABLE: Table = {
    **COMMON,
    **PASSING,
    **_STATE,
    "config": {**POOL_FIELDS["config"], "resourceLabels": COMMON["labels"]},
}

_SIZE = Row(check=lambda nodes: rules.count(nodes, "It", 0, pool.MOST_NODES))
_SWITCH = Row(rows={"enabled": REQUIRED})
_SSDS = {"localSsdCount": REQUIRED}
_SECRET = Row(rows={"secretRef": refs.SECRET_VERSION.row("gcpSecretManagerSecretUri")})
_CERTIFICATE = Row(rows={"secretRef": refs.SECRET_VERSION.row("secretUri")})
_CONTAINERD = {
    "privateRegistryAccessConfig": Row(
        also={
            "certificateAuthorityDomainConfig": Row(
                also={"gcpSecretManagerCertificateConfig": _CERTIFICATE}
            )
        }
    ),
    "registryHosts": Row(
        also={
            "hosts": Row(
                also={"ca": _SECRET, "client": Row(rows={"cert": _SECRET, "key": _SECRET})}
            )
        }
    ),
}
_ACCELERATOR = {
    "type": Row(to="acceleratorType", required=True),
    "count": Row(to="acceleratorCount", required=True),
    "gpuDriverInstallationConfig": Row(rows={"gpuDriverVersion": REQUIRED}),
    "gpuPartitionSize": SAME,
    "gpuSharingConfig": Row(
        rows={"gpuSharingStrategy": REQUIRED, "maxSharedClientsPerGpu": REQUIRED}
    ),
}
# Config Connector speaks GKE's beta API, three of whose fields have successors in v1.
_BETA_METADATA = {
    "UNSPECIFIED": "MODE_UNSPECIFIED",
    "EXPOSE": "GCE_METADATA",
    "GKE_METADATA_SERVER": "GKE_METADATA",
}
_NODE_CONFIG = {
    "machineType": Row(check=lambda value: rules.name(value, "machine type")),
    **same("diskSizeGb diskType imageType minCpuPlatform spot preemptible localSsdCount"),
    **same("labels resourceLabels advancedMachineFeatures linuxNodeConfig shieldedInstanceConfig"),
    "bootDiskKMSCryptoKeyRef": refs.KMS_KEY.row("bootDiskKmsKey"),
    "confidentialNodes": Row(also={"enabled": REQUIRED}),
    "containerdConfig": Row(also=_CONTAINERD),
    "ephemeralStorageConfig": Row(to="ephemeralStorageLocalSsdConfig", rows=_SSDS, alias=True),
    "ephemeralStorageLocalSsdConfig": Row(also=_SSDS),
    "fastSocket": _SWITCH,
    "gcfsConfig": _SWITCH,
    "guestAccelerator": Row(to="accelerators", rows=_ACCELERATOR),
    "gvnic": _SWITCH,
    "hostMaintenancePolicy": Row(codec=Refused("Only GKE's beta API has this.")),
    "kubeletConfig": Row(also={"cpuManagerPolicy": REQUIRED}),
    "localNvmeSsdBlockConfig": Row(rows=_SSDS),
    "loggingVariant": Row(to="loggingConfig.variantConfig.variant"),
    "metadata": FREE,
    "nodeGroupRef": refs.NODE_GROUP.row("nodeGroup"),
    "oauthScopes": Row(check=scope),
    "reservationAffinity": Row(also={"consumeReservationType": REQUIRED}),
    "resourceManagerTags": Row(to="resourceManagerTags.tags"),
    "sandboxConfig": Row(
        rows={"sandboxType": Row(to="type", renamed={"gvisor": "GVISOR"}, required=True)}
    ),
    "serviceAccountRef": refs.ACCOUNT.row("serviceAccount"),
    "soleTenantConfig": Row(
        rows={
            "nodeAffinity": Row(
                to="nodeAffinities",
                rows=dict.fromkeys(("key", "operator", "values"), REQUIRED),
                required=True,
            )
        }
    ),
    "tags": Row(check=tag),
    "taint": Row(to="taints", rows=dict.fromkeys(("key", "value", "effect"), REQUIRED)),
    "windowsNodeConfig": Row(
        rows={
            "osVersion": Row(
                renamed={"OS_2019": "OS_VERSION_LTSC2019", "OS_2022": "OS_VERSION_LTSC2022"}
            )
        }
    ),
    "workloadMetadataConfig": Row(
        rows={"mode": SAME, "nodeMetadata": Row(to="mode", renamed=_BETA_METADATA, alias=True)}
    ),
}
_SUBNETWORK = refs.SUBNETWORK.row("subnetwork")
_NETWORK_CONFIG = {
    "additionalNodeNetworkConfigs": Row(
        rows={"networkRef": refs.NETWORK.row("network"), "subnetworkRef": _SUBNETWORK}
    ),
    "additionalPodNetworkConfigs": Row(
        also={
            "maxPodsPerNode": Row(to="maxPodsPerNode.maxPodsPerNode"),
            "subnetworkRef": _SUBNETWORK,
        }
    ),
    "podCidrOverprovisionConfig": Row(rows={"disabled": Row(to="disable", required=True)}),
    "subnetworkRef": replace(refs.SUBNETWORK, always=True).row("subnetwork"),
}
_ROWS = {
    "resourceID": RESOURCE_ID,
    "namePrefix": SAME,
    "clusterRef": refs.CLUSTER.row("cluster", required=True),
    "location": Row(check=pool.location, required=True),
    "nodeLocations": Row(to="zones", check=rules.zone),
    "initialNodeCount": _SIZE,
    "nodeCount": _SIZE,
    **same("version management queuedProvisioning"),
    "autoscaling": Row(
        rows=same("minNodeCount maxNodeCount totalMinNodeCount totalMaxNodeCount locationPolicy")
    ),
    "maxPodsPerNode": Row(to="maxPodsConstraint.maxPodsPerNode"),
    "networkConfig": Row(also=_NETWORK_CONFIG),
    "nodeConfig": Row(to="config", rows=_NODE_CONFIG),
    "placementPolicy": Row(also={"policyNameRef": refs.POLICY.row("policyName"), "type": REQUIRED}),
    "upgradeSettings": Row(
        also={"blueGreenSettings": Row(also={"standardRolloutPolicy": REQUIRED})}
    ),
}


class PoolFormat(Format):
    kind = "ContainerNodePool"
    api_version = "container.cnrm.cloud.google.com/v1beta1"
    rows = _ROWS
    table = _TABLE
    state = _STATE
    renames = {"locations": "spec.nodeLocations"}  # noqa: RUF012

    def to_state(self, json: Json, document: Document) -> None:
        project, location, json["cluster"] = pool.cluster_parts(json["cluster"])
        if location not in (None, json["location"]):
            document.error_at("spec.location", f"Its cluster is in {location}. Write that here.")
        if project and json.setdefault("project", project) != project:
            document.error_at("spec.clusterRef", f"A pool is in its cluster's project, {project}.")
        if "autoscaling" in json:
            json["autoscaling"]["enabled"] = True
        if labels := json.get("config", {}).pop("resourceLabels", None):
            json["labels"] = json.get("labels", {}) | labels
        if json.get("config") == {}:
            del json["config"]

    def from_state(self, json: Json, description: PoolDescription) -> None:
        json["location"] = description.place
        if not description.fields.at("autoscaling.enabled"):
            json.pop("autoscaling", None)
        # Config Connector gives a pool none of metadata.labels.
        if labels := json.pop("labels", None):
            json.setdefault("config", {})["resourceLabels"] = labels

    def remarks(self, description: PoolDescription) -> list[str]:
        policy = "tpukit creates this slice's workload policy. Config Connector needs it named."
        guess = "The spec does not say where its cluster is, so location is a guess."
        applying = {policy: description.has_own_policy, guess: not description.location}
        return [remark for remark, applies in applying.items() if applies]

    def build(self, state: Json, common: dict[str, Any]) -> PoolDescription:
        if prefix := state.get("namePrefix"):
            rules.name(f"{prefix}0", "name prefix")
        count = state.get("nodeCount")
        return PoolDescription(
            **{**common, "zones": tuple(sorted(set(common["zones"])))},
            cluster=rules.name(state.get("cluster"), "cluster name"),
            location=pool.location(state["location"]) if "location" in state else None,
            name_prefix=prefix,
            node_count=count and rules.count(count, "nodeCount", 0, pool.MOST_NODES),
            fields=Fields({key: value for key, value in state.items() if key in POOL_FIELDS}),
        )

    def flatten(self, description: PoolDescription) -> Json:
        return description.fields.json() | {
            "cluster": description.cluster,
            "location": description.location,
            "namePrefix": description.name_prefix,
            "nodeCount": description.node_count,
        }
