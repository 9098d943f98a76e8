"""The settings schema, params.yaml, --set overrides and deviations from a paper's protocol."""
