-- $1 the id to go on below, $2 how many.
select kind.name, letter.* from pgdrain.dead_letter as letter
join pgdrain.kind on kind.id = letter.kind
where letter.id < $1
order by letter.id desc limit $2
