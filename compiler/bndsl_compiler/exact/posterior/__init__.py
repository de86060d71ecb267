"""The posterior of the parameters, with the latent variables integrated out."""
