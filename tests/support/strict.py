"""The backend "strict", which holds CPU programs to the rules that NCCL sets on GPUs.

- A group's operations, sends and receives included, run one after another in the order issued.
- A send finishes only once its receive is posted, and their sizes and dtypes must match.
- The outputs of an asynchronous operation hold junk until `wait()`, and nothing may write to its
  inputs or outputs before then.
- The operations of one `batch_isend_irecv` run together, as in an ncclGroup.
- Tensors are contiguous, and there are no bitwise reductions.

A program that would deadlock under NCCL gets a CommError at the group's time-out.
"""

import queue
import sys
import threading
from concurrent.futures import Future
from functools import partial

import torch
import torch.distributed as dist

from megapar import CommError
from megapar._core import comm
from megapar.distributed.interface import Group
from megapar.distributed.rendezvous import connect, fresh_store
from megapar.distributed.work import DONE, Futures


class RuleError(CommError):
    """The program does something that NCCL refuses, or that is a race there."""


def _bytes(tensor):
    """The tensor's memory. Writing through it, like a transport, is invisible to autograd."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _poison(tensor):
    if tensor.is_floating_point():
        _bytes(tensor).fill_(0xFF)  # NaN at every width.
    else:
        _bytes(tensor).fill_(1 if tensor.dtype == torch.bool else 0xA5)


class _Operation:
    """An asynchronous operation. It runs on private copies, and `deliver` hands over the result."""

    def __init__(self, kind, inputs, outputs, reduction, peer, tag):
        self.kind, self.peer, self.outputs = kind, peer, outputs
        sources = tuple(tensor.detach().clone() for tensor in inputs)
        self._results = tuple(torch.empty_like(tensor) for tensor in outputs)
        self.arguments = (kind, sources, self._results, reduction, peer, tag)
        for tensor in outputs:
            _poison(tensor)
        if kind in (comm.ALL_GATHER, comm.BROADCAST):  # In place, these only read their input.
            for tensor, source in zip(inputs, sources, strict=True):
                tensor.data.copy_(source)
        self._watched = [(view, view.clone()) for view in map(_bytes, inputs + outputs)]

    def deliver(self):
        if not all(torch.equal(view, before) for view, before in self._watched):
            raise RuleError("A tensor of an asynchronous operation was modified before wait().")
        for output, result in zip(self.outputs, self._results, strict=True):
            output.data.copy_(result)
        self._watched = self._results = self.arguments = ()


class _Work(dist.Work):
    def __init__(self, operations, finished, futures):
        super().__init__()
        self.operations, self.finished, self._futures = operations, finished, futures
        self._outputs = [output for operation in operations for output in operation.outputs]

    def wait(self, timeout=None):
        self.finished.result(timeout.total_seconds() if timeout else None)
        while self.operations:
            self.operations.pop(0).deliver()
        return True

    def is_completed(self):
        return self.finished.done()

    def result(self):
        return self._outputs

    def get_future(self):
        return self._futures.of(self)


def _batch_length():
    """How many operations the `batch_isend_irecv` that is calling has; 1 if there is none.

    torch tells only its C++ backends where a batch begins and ends, so this looks at the stack.
    """
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code is dist.batch_isend_irecv.__code__:
            return len(frame.f_locals["p2p_op_list"])
    return 1


class StrictGroup(Group):
    """Runs its operations on one thread, which plays the part of NCCL's stream."""

    def __init__(self, options, _pg_options):
        rank, size = options.group_rank, options.group_size
        super().__init__(options.store, rank, size)
        names = tuple(options.global_ranks_in_group or range(size))
        # On the second, a receiver tells the sender that the receive is posted.
        self._data, self._posted = (
            connect(fresh_store(options.store, size), rank, names, options.timeout) for _ in "12"
        )
        self._timeout_s = options.timeout.total_seconds()
        self._token = (torch.empty(0),)
        self._futures = Futures(abandon=self._close)
        self._stream = None
        self._batch = []
        self._last = Future()
        self._last.set_result(None)

    def getBackendName(self):
        return "strict"

    def set_timeout(self, timeout):
        self._timeout_s = timeout.total_seconds()

    def shutdown(self):
        self._futures.close()

    def _close(self):
        self._data.close()
        self._posted.close()
        if self._stream is not None:
            self._stream.put(None)

    def _issue(self, kind, inputs, outputs, opts, reduction=comm.SUM, peer=0, tag=0):
        if not all(tensor.is_contiguous() for tensor in inputs + outputs):
            raise RuleError("NCCL takes only contiguous tensors.")
        if reduction in (comm.BAND, comm.BOR, comm.BXOR):
            raise RuleError("NCCL has no bitwise reductions.")
        if opts is not None and not opts.asyncOp:
            self._last.result()
            self._data.run(kind, inputs, outputs, reduction, peer, tag, self._timeout_s)
            return DONE

        operation = _Operation(kind, inputs, outputs, reduction, peer, tag)
        if not self._batch:
            self._last = Future()
        self._batch.append(operation)
        if len(self._batch) == _batch_length():
            self._enqueue(partial(self._run_together, self._batch), self._last)
            self._batch = []
        return _Work([operation], self._last, self._futures)

    def _combine(self, works):
        operations = [each for work in works if work is not DONE for each in work.operations]
        return _Work(operations, self._last, self._futures)

    def _run_together(self, operations):
        requests = []
        for operation in operations:
            if operation.kind == comm.RECV:
                signal = (comm.SEND, self._token, ())
            elif operation.kind == comm.SEND:
                signal = (comm.RECV, (), self._token)
            else:
                continue
            requests.append(self._posted.start(*signal, comm.SUM, operation.peer, 0))
        requests += [self._data.start(*operation.arguments) for operation in operations]
        try:
            for request in filter(None, requests):
                request.wait(self._timeout_s)
        except CommError as error:
            error.add_note("Under NCCL's rules a send waits for its receive, and blocks its group.")
            raise

    def _enqueue(self, job, finished):
        if self._stream is None:
            self._stream = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(self._stream,), daemon=True).start()
        self._stream.put((job, finished))


def _serve(stream):
    failure = None
    while item := stream.get():
        job, finished = item
        try:
            if failure is None:
                job()
        except Exception as error:
            failure = error
        del item, job
        if failure is None:
            finished.set_result(None)
        else:
            finished.set_exception(failure)


dist.Backend.register_backend("strict", StrictGroup, extended_api=True, devices=["cpu"])
