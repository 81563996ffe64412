//! Who gets in, and who goes first, when the store can't keep up.

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use onceward::domain::{Answer, Key, Reason};
use tokio::time::{Instant, sleep};

use super::{
    races::{begin, complete},
    replica::{call, command, context, key, ready},
    store::{Database, Fault},
};

fn key_in(namespace: &str, number: usize) -> Key {
    Key::new(
        namespace.into(),
        String::new(),
        "simulated".into(),
        number.to_string(),
    )
    .unwrap()
}

#[tokio::test(start_paused = true)]
async fn concurrent_calls_share_writes() {
    let database = Database::new(1);
    let (replica, _tasks) = ready(&database, 0).await;
    join_all((0..1000).map(|number| call(&replica, number, begin(1)))).await;
    let sizes = database.tables().write_sizes.clone();
    assert_eq!(sizes.iter().sum::<usize>(), 1000);
    assert!(sizes.len() <= 10, "{sizes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_flood_is_refused_at_once_and_holds_up_nobody_else() {
    let database = Database::new(1);
    let (replica, _tasks) = ready(&database, 0).await;
    call(&replica, 0, begin(1)).await;
    database
        .tables()
        .script
        .extend([Fault::Stall(Duration::from_millis(100)); 100]);

    let begins = (1..40_000).map(|number| (number, key(number as u64), command(begin(1))));
    let mut flood = replica.submit(begins, &context());
    let mut refused = 0;
    while let Some(Some((_, outcome))) = flood.next().now_or_never() {
        assert_eq!(outcome.unwrap_err().reason, Reason::Overloaded);
        refused += 1;
    }
    assert!((20_000..30_000).contains(&refused), "{refused}");

    let context = context();
    let (finished, neighbour) = tokio::join!(
        replica.call(key(0), command(complete(1)), &context),
        replica.call(key_in("neighbour", 0), command(begin(1)), &context),
    );
    assert!(matches!(finished, Ok(Answer::Ended { .. })));
    assert!(matches!(neighbour, Ok(Answer::Acquired { .. })));
    assert!(
        database.tables().rows.len() < 3000,
        "they waited behind the flood"
    );

    while flood.next().await.is_some() {}
    assert_eq!(
        database.tables().rows.len(),
        40_001 - refused,
        "a refused call wrote"
    );
}

#[tokio::test(start_paused = true)]
async fn one_namespace_cannot_take_every_waiter() {
    let database = Database::new(1);
    let (replica, _tasks) = ready(&database, 0).await;
    let wait = |namespace: &'static str| {
        let (replica, until) = (replica.clone(), Instant::now() + Duration::from_secs(1));
        tokio::spawn(async move {
            replica
                .begin_waiting(key_in(namespace, 0), command(begin(2)), until, &context())
                .await
        })
    };
    for namespace in ["flood", "neighbour"] {
        replica
            .call(key_in(namespace, 0), command(begin(1)), &context())
            .await
            .unwrap();
    }
    let flood: Vec<_> = (0..13_000).map(|_| wait("flood")).collect();
    sleep(Duration::from_millis(500)).await;
    assert!(matches!(
        wait("neighbour").await.unwrap(),
        Ok(Answer::InProgress { .. })
    ));
    let outcomes = join_all(flood).await.into_iter().map(Result::unwrap);
    let refusals: Vec<_> = outcomes
        .filter_map(Result::err)
        .map(|refusal| refusal.reason)
        .collect();
    assert_eq!(refusals, [Reason::Overloaded; 1000]);
}
