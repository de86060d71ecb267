"""The posterior of the parameters under the generated model, by the Laplace approximation and HMC."""
