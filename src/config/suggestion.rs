//! Advice for a misspelled key, value or column name.

/// The Jaro-Winkler similarity above which a known name is suggested.
const MIN_SIMILARITY: f64 = 0.75;

/// Returns a sentence that suggests the known name most similar to `name`, or lists all of them if none is similar.
pub fn suggest_name<'a>(name: &str, known_names: impl IntoIterator<Item = &'a str>) -> String {
    let known_names = Vec::from_iter(known_names);
    let get_similarity = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    // A draft's placeholder, such as "external or internal", is equally similar to several names.
    let is_placeholder = name.split(' ').filter(|word| known_names.contains(word)).count() > 1;
    match known_names.iter().max_by(|a, b| get_similarity(a).total_cmp(&get_similarity(b))) {
        Some(best) if get_similarity(best) > MIN_SIMILARITY && !is_placeholder => {
            format!("Did you mean `{best}`?")
        }
        _ => format!("Use one of `{}`.", known_names.join("`, `")),
    }
}
