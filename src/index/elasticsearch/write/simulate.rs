//! Runs documents through the ingest pipelines of a write, without storing them.

use bytes::Bytes;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::document::json::{Node, Parser};
use crate::error::Result;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::{Method, build_protocol_error, encode_docs, encode_segment};
use crate::index::elasticsearch::read::hits;
use crate::model::records::Write;

#[derive(Serialize)]
struct Input<'a> {
    _index: &'a str,
    _id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    _routing: Option<&'a str>,
    _source: &'a RawValue,
}

impl Elasticsearch {
    /// See [`crate::index::IndexReader::simulate_ingest`].
    pub(crate) async fn simulate_pipelines(&self, writes: &[Write]) -> Result<Option<Vec<Option<Bytes>>>> {
        let mut bodies = Vec::from_iter(writes.iter().map(|write| write.body.clone()));
        for index in &self.topology.indices {
            for pipeline in self.inspection.list_pipelines(index) {
                let (mut positions, mut inputs) = (Vec::new(), Vec::new());
                for (position, (write, body)) in writes.iter().zip(&bodies).enumerate() {
                    let Some(body) = body.as_ref().filter(|_| self.resolve_target(write) == Some(index))
                    else {
                        continue;
                    };
                    // Invalid JSON cannot be simulated, so the document's result is its input.
                    let Ok(_source) = serde_json::from_slice(body) else { continue };
                    positions.push(position);
                    let _routing = write.location.routing.as_deref();
                    inputs.push(Input { _index: index, _id: &write.id, _routing, _source });
                }
                if inputs.is_empty() {
                    continue;
                }
                let Some(outputs) = self.simulate_pipeline(pipeline, &inputs).await? else { return Ok(None) };
                positions.into_iter().zip(outputs).for_each(|(position, output)| bodies[position] = output);
            }
        }
        Ok(Some(bodies))
    }

    /// The concrete index that `write` goes to.
    fn resolve_target<'a>(&'a self, write: &'a Write) -> Option<&'a String> {
        match self.topology.indices.contains(&write.location.index) {
            true => Some(&write.location.index),
            false => self.topology.write_index.as_ref().or(self.topology.indices.first()),
        }
    }

    /// `None` if the user lacks the privilege to simulate.
    async fn simulate_pipeline(
        &self,
        pipeline: &str,
        inputs: &[Input<'_>],
    ) -> Result<Option<Vec<Option<Bytes>>>> {
        let path = format!("_ingest/pipeline/{}/_simulate", encode_segment(pipeline));
        let reply = self.client.send_with_retry(Method::Post, &path, Some(encode_docs(inputs)?)).await?;
        if matches!(reply.status, 401 | 403) {
            return Ok(None);
        }
        let (body, mut parser) = (reply.into_body()?, Parser::default());
        let results = hits::parse_reply(&mut parser, &body)?.get("docs").into_iter().flat_map(Node::elements);
        // A dropped document is `null`, and a failed one has `error` instead of `doc`.
        let outputs =
            Vec::from_iter(results.map(|result| Some(body.slice_ref(result.get_path("doc._source")?.raw()))));
        if outputs.len() != inputs.len() {
            return Err(build_protocol_error("a pipeline simulation has too few results"));
        }
        Ok(Some(outputs))
    }
}
