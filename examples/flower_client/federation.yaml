# Runs the Flower app in this folder, with no SuperLink and no SuperNodes:
#
#   flox run examples/flower_client/federation.yaml
#
# To train elsewhere, give an endpoint a backend. The app stays as it is.

rounds: 10
trainer: {type: flower, app: digits_app.client_app:app}
endpoints:
  - {name: north}
  - {name: south}
  - {name: west}
