"""Google's own client with its default settings, as text for a subprocess."""

BARE_CLIENT = """
import os
import google.cloud.common
from google.cloud import tpu_v2
from google.oauth2.credentials import Credentials

def client():
    transport = tpu_v2.TpuClient.get_transport_class("rest")
    token = Credentials(os.environ["TPUKIT_TOKEN"])
    host = os.environ["TPUKIT_ENDPOINT"]
    return tpu_v2.TpuClient(transport=transport(host=host, credentials=token))

def create(client, zone, name):
    parent = f"projects/{os.environ['GOOGLE_CLOUD_PROJECT']}/locations/{zone}"
    node = tpu_v2.Node(accelerator_type="v6e-4", runtime_version="v2-alpha-tpuv6e")
    return client.create_node(parent=parent, node_id=name, node=node)
"""
