//! Creates an index outside every alias, and later moves all aliases of the old index to it.

use serde_json::{Map, Value, json};

use super::client::{AdminClient, Aliases, list_aliases};
use crate::error::Result;
use crate::index::elasticsearch::alias::Alias;
use crate::index::elasticsearch::compatibility::filter::{list_strings, matches_wildcard};
use crate::index::elasticsearch::http::{Method, encode_segment};

pub(super) fn build_swap_actions(aliases: &Aliases, from: &str, to: &str) -> Value {
    let build_pair = |(name, entry): (&String, &Value)| {
        let mut add = entry.clone();
        (add["index"], add["alias"]) = (to.into(), name.as_str().into());
        [json!({"remove": {"index": from, "alias": name, "must_exist": true}}), json!({"add": add})]
    };
    json!({"actions": Vec::from_iter(aliases.iter().flat_map(build_pair))})
}

impl AdminClient<'_> {
    /// The server cannot create an index without its template's aliases. Each is therefore overridden
    /// with an alias that matches no document and accepts no write, and is removed immediately.
    pub(super) async fn create_without_aliases(&self, index: &str) -> Result<()> {
        let mut overrides = self.predict_template_aliases(index).await?;
        for entry in overrides.values_mut() {
            let is_hidden = entry["is_hidden"].as_bool();
            *entry = json!({"filter": {"match_none": {}}, "is_write_index": false});
            is_hidden.inspect(|is_hidden| entry["is_hidden"] = (*is_hidden).into());
        }
        // An alias over two indices rejects writes unless one of them is marked as its write index.
        let unmarked = self.find_implicit_write_aliases(&overrides).await?;
        let create = async {
            self.put_current_aliases(&unmarked, true).await?;
            self.put_index(index, &overrides).await?;
            // The prediction needs a privilege that the user may lack, so the actual aliases are read.
            for name in self.read_aliases(index).await?.keys() {
                let path = format!("{}/_alias/{}", encode_segment(index), encode_segment(name));
                self.send_request(Method::Delete, &path, None).await?.check_deleted()?;
            }
            Ok(())
        };
        create.await.and(self.put_current_aliases(&unmarked, false).await)
    }

    pub(super) async fn read_aliases(&self, index: &str) -> Result<Aliases> {
        Ok(list_aliases(&Alias::resolve(self.client, index).await?))
    }

    pub(super) async fn list_members(&self, alias: &str) -> Result<Vec<String>> {
        Ok(Alias::resolve(self.client, alias).await?.members.into_keys().collect())
    }

    /// Empty if the user may not read the templates.
    async fn predict_template_aliases(&self, index: &str) -> Result<Aliases> {
        let path = format!("_index_template/_simulate_index/{}", encode_segment(index));
        let reply = self.client.send_with_retry(Method::Post, &path, None).await?;
        let simulated: Value = reply.parse_json().unwrap_or_default();
        let mut templates = vec![simulated["template"].clone()];
        // Legacy templates apply only where no composable template matches.
        if simulated["template"].is_null() {
            let legacy =
                self.client.get_json_or_null("_template?filter_path=*.index_patterns,*.aliases").await?;
            let is_match = |template: &&Value| {
                list_strings(&template["index_patterns"])
                    .iter()
                    .any(|pattern| matches_wildcard(pattern, index))
            };
            templates.extend(legacy.as_object().into_iter().flat_map(Map::values).filter(is_match).cloned());
        }
        let aliases = templates.iter().filter_map(|template| template["aliases"].as_object()).flatten();
        // An alias that is named after the index has no readers yet.
        let is_shared = |(name, _): &(&String, &Value)| !name.contains("{index}") && !name.contains(index);
        Ok(aliases.filter(is_shared).map(|(name, entry)| (name.clone(), entry.clone())).collect())
    }

    /// The `candidates` that accept writes only because the current index is their only index.
    async fn find_implicit_write_aliases(&self, candidates: &Aliases) -> Result<Aliases> {
        let (current, mut found) = (self.aliases.lock().clone(), Aliases::new());
        for (name, entry) in current {
            if candidates.contains_key(&name)
                && entry["is_write_index"].is_null()
                && self.list_members(&name).await?.len() == 1
            {
                found.insert(name, entry);
            }
        }
        Ok(found)
    }

    /// Puts `aliases` on the current index, with `is_write_index: true` if `marks_write_index` is set.
    async fn put_current_aliases(&self, aliases: &Aliases, marks_write_index: bool) -> Result<()> {
        for (name, entry) in aliases {
            let mut entry = entry.clone();
            if marks_write_index {
                entry["is_write_index"] = true.into();
            }
            let path = format!("{}/_alias/{}", encode_segment(&self.current_index), encode_segment(name));
            self.send_request(Method::Put, &path, Some(&entry)).await?.into_body()?;
        }
        Ok(())
    }
}
