"""A pool on a Dask cluster.

A Dask task holds each slot, so Dask decides where and when it exists. The first such task on a Dask
worker starts an *agent*: a thread of ours that drives a `LocalPool`. Batches go straight to it.

    coordinator's thread          network thread                   each Dask worker
    DaskPool, RemoteWorker  <->   Cluster         <== Channel ==>  Agent  <->  LocalPool
    SlotTasks               ------------ Dask's scheduler ------>  hold_slot
"""
