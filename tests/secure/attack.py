"""What a controller can do with all that it has seen: combine any shares, and take masks off."""

from collections import defaultdict

from flox.core.encoding import decode
from flox.core.messages import Request
from flox.core.weights import split_extras
from flox.secure.keys import AgreementKey, combine
from flox.secure.masks import add_masks
from flox.secure.roster import KeyRoster, self_mask
from flox.secure.subject import subject_of


def shares_seen(calls):
    """For each session and site: every share of its seeds that any holder has given."""
    seen = defaultdict(lambda: defaultdict(set))
    for call in calls:
        for owner, share in call.answers.get("unmask", {}).items():
            seen[call.steps["unmask"][0], owner][call.site].add(share)
    return seen


def exposed(calls, *, with_seeds=None):
    """The (round, site) of each vector whose masks all come off.

    `with_seeds` gives stolen seeds by session and site, to show that this does find them.
    """
    rosters = {
        session: KeyRoster(session, **arguments)
        for call in calls
        if "share" in call.answers
        for session, arguments in [call.steps["share"]]
    }
    seeds = defaultdict(list, with_seeds or {})
    for (session, owner), by_holder in shares_seen(calls).items():
        assert all(len(shares) == 1 for shares in by_holder.values()), "a site gave both shares"
        roster = rosters[session]
        holders = list(by_holder)[: roster.threshold]
        seeds[session, owner].append(
            combine({roster.places[holder]: min(by_holder[holder]) for holder in holders})
        )
    return {(c.round, c.site) for c in calls if c.update and _comes_off(c, rosters, seeds)}


def _comes_off(call, rosters, seeds):
    session, terms = call.steps["mask"]
    roster, name = rosters[session], call.site
    model, extras = split_extras(decode(bytearray(call.model))) if call.model else ({}, {})
    request = Request(**{key: call.request[key] for key in Request.__dataclass_fields__})
    context = roster.context(terms["shares"], subject_of(request, model, extras))

    def mask_key(site):
        keys = map(AgreementKey, seeds[session, site])
        return next((key for key in keys if key.public == roster.sites[site]["mask_key"]), None)

    masks = []
    for other in terms["shares"].keys() - {name}:
        if key := mask_key(other):
            masks.append(roster.pair_mask(key, other, name, context))
        elif key := mask_key(name):
            mask, sign = roster.pair_mask(key, name, other, context)
            masks.append((mask, -sign))
    for own in [[], *([(self_mask(seed, context), -1)] for seed in seeds[session, name])]:
        vector = call.vector.copy()
        add_masks(vector, masks + own)
        if vector[0] == 0:  # Every vector begins with a zero.
            return True
    return False
