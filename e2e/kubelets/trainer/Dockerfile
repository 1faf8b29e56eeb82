ARG BASE=python:3.12-slim
FROM ${BASE}
COPY requirements.txt /
RUN python3 -m venv /opt/trainer \
 && /opt/trainer/bin/pip install --no-cache-dir --extra-index-url https://download.pytorch.org/whl/cpu -r /requirements.txt
COPY train.py /
ENV PATH=/opt/trainer/bin:${PATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 USER=trainer
USER 65532:65532
