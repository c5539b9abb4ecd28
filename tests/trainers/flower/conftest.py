from tests.rigs.requirements import require_flower

require_flower()
