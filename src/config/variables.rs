//! Expands environment variables in the string values of a job.

/// Replaces each `${NAME}` with the value from `environment`. `$${` is the escape for a literal `${`.
pub fn expand_variables(text: &str, environment: &dyn Fn(&str) -> Option<String>) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            (expanded, rest) = (expanded + before + "${", after);
            continue;
        }
        let is_name = |(name, _): &(&str, &str)| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let (name, after) = after
            .split_once('}')
            .filter(is_name)
            .ok_or("`${` must begin a variable such as `${NAME}` (write `$${` for a literal `${`)")?;
        let value = environment(name).ok_or_else(|| {
            format!("the environment variable {name} is not set. Set it, or remove `${{{name}}}`.")
        })?;
        (expanded, rest) = (expanded + before + &value, after);
    }
    Ok(expanded + rest)
}
