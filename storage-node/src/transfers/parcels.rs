//! Cutting what a snapshot's head lists into parcels, whose ranges follow each other without a gap.

use std::ops::Range;

use futures_util::{Stream, TryStreamExt, stream};
use varve_format::BlockNumber;
use varve_volume::{Listing, Span};

use super::Setback;

/// What to fetch for one parcel.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Order {
    pub(super) range: Range<u64>,
    pub(super) spans: Vec<Span>,
}

/// From block `from` to the end of the largest volume, with at most `changes` in each.
pub(super) fn orders(
    from: u64,
    changes: u64,
    list: &impl AsyncFn(u64) -> Result<Listing, Setback>,
) -> impl Stream<Item = Result<Order, Setback>> {
    let next = move |from: u64| async move {
        if from >= BlockNumber::END.0 {
            return Ok(None);
        }
        let listing = list(from).await?;
        // It may come from another cluster.
        let bounds = listing.spans.iter().flat_map(|span| [span.blocks.start, span.blocks.end]);
        if listing.end == from || ![from].into_iter().chain(bounds).chain([listing.end, BlockNumber::END.0]).is_sorted()
        {
            return Err(Setback::Final("the source lists its blocks out of order".into()));
        }
        let end = listing.end;
        Ok(Some((stream::iter(cut(from, listing, changes).map(Ok)), end)))
    };
    stream::try_unfold(from, next).try_flatten()
}

fn cut(mut from: u64, Listing { spans, end }: Listing, changes: u64) -> impl Iterator<Item = Order> {
    let mut left = spans.into_iter().filter(|span| !span.blocks.is_empty()).peekable();
    std::iter::from_fn(move || {
        let (mut spans, mut room) = (Vec::new(), changes);
        while let Some(span) = left.peek_mut().filter(|_| room > 0) {
            let Range { start, end } = span.blocks;
            span.blocks.start = if span.has_data { end.min(start + room) } else { end };
            room -= if span.has_data { span.blocks.start - start } else { 1 };
            spans.push(Span { blocks: start..span.blocks.start, has_data: span.has_data });
            left.next_if(|span| span.blocks.is_empty());
        }
        let range = from..left.peek().map_or(end, |next| next.blocks.start);
        from = range.end;
        (!range.is_empty()).then_some(Order { range, spans })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parcels_cover_a_listing_without_a_gap_and_keep_to_their_size() {
        let span = |blocks, has_data| Span { blocks, has_data };
        let listing = Listing { spans: vec![span(2..7, true), span(7..900, false), span(950..952, true)], end: 1000 };
        let expected = [
            Order { range: 1..5, spans: vec![span(2..5, true)] },
            Order { range: 5..950, spans: vec![span(5..7, true), span(7..900, false)] },
            Order { range: 950..1000, spans: vec![span(950..952, true)] },
        ];
        assert_eq!(cut(1, listing, 3).collect::<Vec<_>>(), expected);
        let empty: Vec<_> = cut(0, Listing { spans: Vec::new(), end: 9 }, 3).collect();
        assert_eq!(empty, [Order { range: 0..9, spans: Vec::new() }]);
    }
}
