"""What both sides of secure aggregation compute: keys, masks, and numbers as 64-bit words.

The protocol is that of Bonawitz et al. (2017), "Practical Secure Aggregation for Privacy-Preserving
Machine Learning", figure 4, with the parts for an active adversary. A site's half is in
`client/secure/`, and the controller's in `controller/secure/`.
"""
