//! The vBucket map, and the cluster configuration that clients receive.

use serde_json::{Value, json};

pub const HOST: &str = "127.0.0.1";
pub const NODE_COUNT: usize = 2;
const VBUCKET_COUNT: usize = 1024;

/// One node's ports. The HTTP ports serve both the query and the management service.
#[derive(Clone, Copy)]
pub struct Ports {
    pub kv: u16,
    pub kv_tls: u16,
    pub http: u16,
    pub http_tls: u16,
}

/// All buckets share one map.
pub struct Topology {
    pub nodes: Vec<Ports>,
    revision: u64,
    owners: Vec<usize>,
}

pub fn get_vbucket(key: &[u8]) -> u16 {
    ((crc32fast::hash(key) >> 16) & 0x7fff) as u16 % VBUCKET_COUNT as u16
}

impl Topology {
    pub fn new(nodes: Vec<Ports>) -> Self {
        let owners = (0..VBUCKET_COUNT).map(|vbucket| vbucket * NODE_COUNT / VBUCKET_COUNT).collect();
        Self { nodes, revision: 1, owners }
    }

    pub fn get_owner(&self, vbucket: u16) -> Option<usize> {
        self.owners.get(usize::from(vbucket)).copied()
    }

    pub fn move_vbucket(&mut self, vbucket: u16) {
        let owner = &mut self.owners[usize::from(vbucket)];
        *owner = (*owner + 1) % NODE_COUNT;
        self.revision += 1;
    }

    /// The configuration as `node` serves it: the bucket's, or the cluster's if `bucket` is `None`.
    pub fn build_config(&self, node: usize, bucket: Option<&str>) -> Vec<u8> {
        let mut services: Vec<Value> = self.nodes.iter().map(describe_services).collect();
        services[node]["thisNode"] = json!(true);
        let mut config = json!({
            "rev": self.revision,
            "revEpoch": 1,
            "nodesExt": services,
            "clusterCapabilitiesVer": [1, 0],
            "clusterCapabilities": {"n1ql": ["enhancedPreparedStatements"]},
        });
        if let Some(bucket) = bucket {
            self.describe_bucket(bucket, &mut config);
        }
        config.to_string().into_bytes()
    }

    fn describe_bucket(&self, bucket: &str, config: &mut Value) {
        let address = |port| format!("{HOST}:{port}");
        let node = |ports: &Ports| json!({"hostname": address(ports.http), "ports": {"direct": ports.kv}});
        config["name"] = json!(bucket);
        config["uuid"] = json!(format!("{:032x}", crc32fast::hash(bucket.as_bytes())));
        config["nodeLocator"] = json!("vbucket");
        config["nodes"] = self.nodes.iter().map(node).collect();
        config["bucketCapabilitiesVer"] = json!("");
        config["bucketCapabilities"] = json!(["collections", "cccp", "touch", "nodesExt"]);
        config["vBucketServerMap"] = json!({
            "hashAlgorithm": "CRC",
            "numReplicas": 0,
            "serverList": self.nodes.iter().map(|ports| address(ports.kv)).collect::<Value>(),
            "vBucketMap": self.owners.iter().map(|owner| json!([owner])).collect::<Value>(),
        });
    }
}

fn describe_services(ports: &Ports) -> Value {
    json!({
        "hostname": HOST,
        "services": {
            "kv": ports.kv, "kvSSL": ports.kv_tls,
            "mgmt": ports.http, "mgmtSSL": ports.http_tls,
            "n1ql": ports.http, "n1qlSSL": ports.http_tls,
        },
    })
}
